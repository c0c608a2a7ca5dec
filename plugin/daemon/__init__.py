"""Wires the parts together and supervises them. Only this package knows them all."""
