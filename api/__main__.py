"""`python -m opkiln` is the command line."""

from opkiln.tools.cli import main

if __name__ == "__main__":
    main(prog_name="opkiln")
