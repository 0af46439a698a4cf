"""Containers: specs that connect other layers."""
