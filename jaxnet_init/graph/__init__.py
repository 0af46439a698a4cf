"""The one reading of a jaxpr: uses, fans, layers and wiring; and `adopt`, which makes it a spec."""
