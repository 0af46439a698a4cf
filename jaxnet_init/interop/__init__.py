"""Running other libraries' init functions, and living in their modules."""
