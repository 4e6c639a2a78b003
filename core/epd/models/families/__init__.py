"""One module per family: its config, tensor names and prompt layout. None imports torch."""
