"""A model behind HTTP: the server, and the review page. They need the extra `serve`."""
