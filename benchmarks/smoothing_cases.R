# R's answers for the samples of smoothing_cases.py, and survival's rats, which Rdatasets lacks.
suppressMessages({
  library(mgcv)
  library(survival)
})
case <- commandArgs(TRUE)[1]
frailty_sd <- function(rows) {
  fit <- coxph(Surv(time, event) ~ x + frailty(group, distribution = "gaussian"), rows)
  sqrt(fit$history[[1]]$theta)
}
ring_rmse <- function(rows) {
  fit <- gam(y ~ s(x, z, k = 100), data = rows, method = "REML")
  sqrt(mean((fitted(fit) - rows$truth)^2))
}
found <- if (case == "rats") {
  with(survival::rats, data.frame(time, event = status, x = rx, group = litter))
} else {
  samples <- read.csv(file("stdin"))
  unname(sapply(split(samples, samples$run), match.fun(case)))
}
cat(jsonlite::toJSON(found, digits = 10))
