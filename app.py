"""Serves the page and the HTTP API: `python app.py FLAGS` is `vergence serve FLAGS`."""

import sys

from vergence_demo.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
