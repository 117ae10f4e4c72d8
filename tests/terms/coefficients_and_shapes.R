# Writes coefficients_and_shapes.json: mgcv's varying coefficients and its monotone fit by pcls.
#
#   apt-get install r-cran-{mgcv,jsonlite}
#   Rscript tests/terms/coefficients_and_shapes.R tests/terms/coefficients_and_shapes.json

suppressPackageStartupMessages(library(mgcv))
set.seed(1)
n <- 300
rows <- data.frame(x = round(runif(n), 3), z = round(rnorm(n, 1), 2))
rows$y <- round(with(rows, 2 + z * (1 + sin(5 * x)) + rnorm(n, 0, 0.6)), 2)
rows$count <- rpois(n, with(rows, exp(1 + 0.4 * z * cos(4 * x))))
rows$rising <- round(2 * plogis(20 * (rows$x - 0.5)) + rnorm(n, 0, 0.4), 2)
grid <- data.frame(x = seq(0.05, 0.95, 0.05), z = 1)

coefficient <- function(formula, family) {
  fit <- gam(formula, family, rows, method = "REML")
  found <- predict(fit, grid, type = "terms", se.fit = TRUE, unconditional = TRUE)
  list(
    effect = c(found$fit), se = c(found$se.fit), edf = sum(fit$edf) - 1,
    intercept = unname(coef(fit)[1])
  )
}

# The smoothing parameter is that of the free fit, as pcls takes it as given.
free <- gam(rising ~ s(x, k = 20, bs = "cr"), data = rows, method = "REML")
basis <- smoothCon(s(x, k = 20, bs = "cr"), rows)[[1]]
bounds <- mono.con(basis$xp)
held <- pcls(list(
  X = basis$X, y = rows$rising, w = rep(1, n), S = basis$S, sp = free$sp, off = 0,
  p = basis$xp, C = matrix(0, 0, 0), Ain = bounds$A, bin = bounds$b
))

jsonlite::write_json(
  list(
    rows = rows, grid = grid$x,
    normal = coefficient(y ~ s(x, by = z, k = 20), gaussian()),
    poisson = coefficient(count ~ s(x, by = z, k = 20), poisson()),
    increasing = c(Predict.matrix(basis, grid) %*% held)
  ),
  commandArgs(TRUE)[1],
  dataframe = "columns", auto_unbox = TRUE, digits = 6
)
