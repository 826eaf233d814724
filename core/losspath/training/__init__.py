"""Objectives, optimizers and sampling."""
