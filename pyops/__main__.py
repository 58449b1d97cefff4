"""`python -m pyops`."""

from pyops._cli import run

if __name__ == "__main__":
    run()
