"""Response distributions, links and quantile residuals."""
