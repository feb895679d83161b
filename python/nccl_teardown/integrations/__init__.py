"""Thin attachments to training frameworks. Each module needs its framework only when used."""
