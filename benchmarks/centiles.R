# gamlss for centiles.py.
#
#   Rscript centiles.R table NAME Y X     prints two columns of a table of gamlss.data
#   Rscript centiles.R fit < rows.csv     fits the rows that are not held out, and scores the others
suppressMessages(library(gamlss))
given <- commandArgs(trailingOnly = TRUE)

if (given[1] == "table") {
  found <- setNames(get(given[2])[given[3:4]], c("y", "x"))
} else {
  rows <- read.csv(file("stdin"))
  test <- rows[rows$held_out == 1, ]
  train <- rows[rows$held_out == 0, ]
  seconds <- system.time(
    fit <- gamlss(y ~ pb(x), ~ pb(x), ~ pb(x), ~ pb(x), BCT, train, n.cyc = 100, trace = FALSE)
  )[["elapsed"]]
  capture.output(at <- predictAll(fit, test["x"], data = train))
  found <- list(
    seconds = seconds,
    converged = fit$converged,
    log_density = dBCT(test$y, at$mu, at$sigma, at$nu, at$tau, log = TRUE),
    cdf = pBCT(test$y, at$mu, at$sigma, at$nu, at$tau)
  )
}
cat(jsonlite::toJSON(found, dataframe = "columns", auto_unbox = TRUE, digits = NA))
