"""A static page of cards. `write_page` takes plain data; the other modules make that data from embeddings."""

from ti_loader.gallery.page import Card, Group, Picture, Problem, write_page

__all__ = ["Card", "Group", "Picture", "Problem", "write_page"]
