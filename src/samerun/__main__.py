"""`python -m samerun`."""

from samerun.cli.main import main

main()
