"""The application behind ``fastemb train``, ``eval`` and ``predict``.

reading/   files of any format become `Cells` of text, and those become `Examples` of keys
model/     a factorization machine learns from `Examples`, through the engine's public API
"""
