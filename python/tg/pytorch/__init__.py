"""PyTorch modules as models. The importer itself is native; this exports a module for it, and calls what comes of that."""
