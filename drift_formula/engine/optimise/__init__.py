"""Optimisers: penalised Newton iterations, smoothing parameter selection, and Adam."""
