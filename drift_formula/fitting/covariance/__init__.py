"""Robust covariance estimators: for clusters, time series and surveys."""
