"""What stands in for a GPU: the interpreter, the sanitizer, compiling for a target, and checks on SASS. Internal."""
