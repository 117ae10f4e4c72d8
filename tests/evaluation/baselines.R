# Makes baselines.json, which holds simulated rows and R's fits of the baselines to them:
#     Rscript tests/evaluation/baselines.R > tests/evaluation/baselines.json
suppressPackageStartupMessages({
  library(mgcv)
  library(survival)
})
set.seed(1)
n <- 300
rows <- data.frame(
  x = round(runif(n), 3), z = round(runif(n), 3), g = sample(c("a", "b"), n, TRUE),
  w = sample(1:3, n, TRUE)
)
signal <- with(rows, sin(2 * pi * x) + z + 0.5 * (g == "b"))
rows$y <- round(signal + rnorm(n, sd = 0.5), 3)
rows$count <- rpois(n, exp(signal))
rows$yes <- rbinom(n, 1, plogis(2 * signal - 1.5))
rows$grade <- findInterval(signal + rlogis(n), c(-0.5, 0.7, 2))
rows$entry <- round(runif(n, 0, 0.5) * rbinom(n, 1, 0.5), 2)
failure <- (rows$entry^1.5 + rexp(n) / exp(signal - 1))^(1 / 1.5)
censoring <- rows$entry + runif(n, 0, 3)
rows$time <- round(pmin(failure, censoring) + 0.01, 2)
rows$event <- as.numeric(failure <= censoring)
rows$exposure <- round(exp(rnorm(n)), 2)
rows$spread <- rnbinom(n, size = 2, mu = rows$exposure * exp(signal))
rows$trials <- sample(1:20, n, TRUE)
rows$hits <- rbinom(n, rows$trials, plogis(signal - 1))
repeated <- rows[rep(seq_len(n), rows$w), ]
first <- rows[1:20, ]

additive <- function(formula, family, data = rows) {
  fit <- gam(formula, family, data, method = "REML")
  list(mean = as.vector(predict(fit, first, type = "response")), sd = sqrt(fit$sig2))
}
negbin <- gam(spread ~ s(x) + z + g + offset(log(exposure)), nb(), repeated, method = "REML")
ordered <- MASS::polr(factor(grade) ~ x + z + g, rows, weights = w, Hess = TRUE,
                      control = list(reltol = 1e-14))
# Unweighted: on the repeated rows REML has two optima, and mgcv finds either.
cuts <- sort(unique(c(
  quantile(with(rows, time[event == 1]), 1:39 / 40, type = 1), 0:20 / 20 * max(rows$time),
  with(rows, exp(seq(log(min(time[event == 1])), log(max(time)), length = 21)))[2:20]
)))
pieces <- survSplit(Surv(entry, time, event) ~ ., transform(rows, g = factor(g)), cut = cuts[-1],
                    episode = "i")
pieces$log_time <- log((cuts[pieces$i] + cuts[pieces$i + 1]) / 2)
pam <- suppressWarnings(gam(
  event ~ s(log_time, by = g, k = 20) + g + x + z + offset(log(time - entry)), poisson(), pieces,
  method = "REML"
))
at <- c(0.3, 0.8, 1.5)

cat(jsonlite::toJSON(list(
  rows = as.list(rows),
  gaussian = additive(y ~ s(x) + s(z) + g, gaussian()),
  weighted = additive(y ~ s(x) + g, gaussian(), repeated),
  by = additive(y ~ s(x, by = g) + g, gaussian(), transform(rows, g = factor(g))),
  tensor = additive(y ~ te(x, z, k = 10, bs = "tp"), gaussian()),
  random = additive(y ~ s(x) + s(g, bs = "re"), gaussian(), transform(rows, g = factor(g))),
  poisson = additive(count ~ s(x) + z + g, poisson()),
  binomial = additive(yes ~ s(x) + g + offset(z), binomial()),
  rate = additive(spread ~ s(x) + g + offset(log(exposure)), poisson()),
  grouped = additive(cbind(hits, trials - hits) ~ s(x) + z + g, binomial(), repeated),
  negbin = list(
    mean = as.vector(predict(negbin, first, type = "response")),
    theta = negbin$family$getTheta(TRUE)
  ),
  polr = list(
    probabilities = unname(predict(ordered, first, type = "probs")),
    slope = coef(ordered)[["z"]], error = sqrt(vcov(ordered)["z", "z"])
  ),
  pam = list(slope = coef(pam)[["z"]], error = sqrt(vcov(pam)["z", "z"])),
  at = at,
  kaplan_meier = summary(survfit(Surv(entry, time, event) ~ 1, rows, weights = w), times = at)$surv
), digits = 8, auto_unbox = TRUE), "\n")
