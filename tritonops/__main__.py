"""`python -m tritonops` is the `tritonops` command."""

from tritonops.cli import main

if __name__ == "__main__":
    main()
