"""The soak: its topics and their models, their clients, and its command."""
