"""The command line: arguments, Hydra's composition and multiruns."""
