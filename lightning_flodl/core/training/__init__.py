"""Runs a `fit` as segments, windows and rounds, both at the coordinator and on a rank.

A window is the steps between two averages, and a round is one try at an average. A segment is the windows up to a point
at which all ranks stand still with one model.
"""
