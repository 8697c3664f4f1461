"""The static subgraphs of a bundle: what goes in and what comes out."""
