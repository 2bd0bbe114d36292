"""The steps of the fusion pass. `pipeline` runs them in order."""
