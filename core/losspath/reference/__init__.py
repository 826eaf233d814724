"""The independent paths that checks compare against. They share no arithmetic with the ops."""
