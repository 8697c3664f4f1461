"""OpenAI's routes for transcriptions and translations."""
