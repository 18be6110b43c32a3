"""The schedule explorer, a panel of ipywidgets around a plotly chart."""
