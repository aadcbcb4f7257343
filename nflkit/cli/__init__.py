"""The command-line interface, which only parses arguments and prints results."""
