"""`foretree serve`: OpenAI's HTTP interface. Needs the extra `serve`."""
