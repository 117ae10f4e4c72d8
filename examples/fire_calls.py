"""Fit a Cox model with neural terms to simulated fire calls, print its table and save its plot."""

from drift_formula import drift
from drift_formula.datasets import simulate_fire_calls

fires = simulate_fire_calls(5000)
res = drift("Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox", fires).fit()

print("These calls are simulated, in an invented city.\n")
print(res.summary())
res.plot_effects().savefig("effects.png", dpi=100)
print("\nSaved the plot as effects.png")
