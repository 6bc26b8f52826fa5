"""Samplers with the names and signatures of fairchem's, metatrain's and GraphNeT's."""
