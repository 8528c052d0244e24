"""One builder for each method: (settings, train frames) -> Recipe. None trains or writes a file."""
