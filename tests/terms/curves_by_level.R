# Writes curves_by_level.json: mgcv's coefficient of a factor beside a curve for each of its levels.
# Run from this folder: Rscript curves_by_level.R
library(mgcv)
set.seed(1)
x <- round(rnorm(300), 3)
a <- factor(ifelse(runif(300) < plogis(1.5 * x), "yes", "no"))
y <- round(2 * x + (a == "yes") * (1 + x / 2) + sin(2 * x) + rnorm(300, sd = 0.5), 3)
fit <- summary(gam(y ~ a + s(x, by = a, bs = "ps"), method = "REML"))$p.table["ayes", ]
found <- list(rows = list(x = x, a = a, y = y), estimate = fit[[1]], se = fit[[2]])
jsonlite::write_json(found, "curves_by_level.json", auto_unbox = TRUE, digits = 8)
