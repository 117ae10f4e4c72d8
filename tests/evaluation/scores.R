# Makes scores.json, which holds simulated times and R's scores of them:
#     Rscript tests/evaluation/scores.R > tests/evaluation/scores.json
library(survival)
set.seed(1)
n <- 60
rate <- round(exp(rnorm(n, sd = 0.6)) / 10, 2)
failure <- rexp(n, rate)
censoring <- runif(n, 0, 30)
rows <- data.frame(
  rate = rate,
  exact = round(pmin(failure, censoring), 4),
  time = ceiling(pmin(failure, censoring)),
  event = as.numeric(failure <= censoring),
  weight = sample(1:3, n, replace = TRUE)
)
rows$entry <- floor(rows$time * runif(n) * rbinom(n, 1, 0.6))
rows$id <- seq_len(n)

harrell <- function(fit) list(value = fit$concordance, variance = fit$var)
repeated <- rows[rep(seq_len(n), rows$weight), ]
at <- c(3.5, 7.5, 12.5)

graf <- function(t) ipred::sbrier(Surv(rows$exact, rows$event), exp(-rows$rate * t), btime = t)[1]
# rttright moves each censored row's weight to those who outlast it.
redistributed <- function(t, until) {
  weight <- if (is.null(until)) rttright(Surv(time, event) ~ 1, repeated) else
    rttright(Surv(time, event) ~ 1, repeated, times = until)
  weight <- if (is.null(until)) weight * repeated$event else weight / sum(weight) * nrow(repeated)
  mean(weight * ((repeated$time > t) - exp(-repeated$rate * t))^2)
}
curve <- survfit(Surv(entry, time, event) ~ 1, rows, weights = weight)

cat(jsonlite::toJSON(list(
  rows = as.list(rows),
  concordance = list(
    censored = harrell(concordance(Surv(time, event) ~ I(-rate), rows)),
    uncensored = harrell(concordance(time ~ I(-rate), rows)),
    weighted = harrell(concordance(Surv(time, event) ~ I(-rate), repeated)),
    delayed = harrell(concordance(Surv(entry, time, event) ~ I(-rate), rows))
  ),
  at = at,
  graf = sapply(at, graf),
  graf_tied_weighted = sapply(at, function(t) redistributed(t, t)),
  reweighted_tied_weighted = sapply(at, function(t) redistributed(t, NULL)),
  kaplan_meier = summary(curve, times = at)$surv
), digits = 12, auto_unbox = TRUE), "\n")
