"""How often `diagnose` finds and places a planted fault, on a zoo of this project's own."""
