"""Stochastic-gradient MCMC over a critic's weights."""
