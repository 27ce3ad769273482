"""Hugging Face's hub and folders."""
