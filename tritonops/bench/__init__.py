"""What `tritonops bench`, `tritonops doctor` and `python -m benchmarks` share. Internal."""
