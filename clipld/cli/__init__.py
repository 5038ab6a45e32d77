"""The command line: parsing, dispatch, diagnostics and exit codes."""
