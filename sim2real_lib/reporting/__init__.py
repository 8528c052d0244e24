"""Presentation of results: figures, tables, sentences and the article. No score is computed."""
