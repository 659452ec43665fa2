"""`turing review`: a page for labelling pictures. It needs the extra `serve`."""
