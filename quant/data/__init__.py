"""From corpora to windows of token ids."""
