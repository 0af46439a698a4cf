"""Models written in other libraries, read from their jaxprs."""
