# mgcv's side of families.py. Fits the first half of the rows by REML, and scores the second half.
suppressMessages({library(mgcv); library(jsonlite)})
given <- commandArgs(TRUE)
rows <- read.csv(file("stdin"), stringsAsFactors = TRUE)
train <- head(rows, nrow(rows) / 2); test <- tail(rows, nrow(rows) / 2); y <- test$y
model <- function(response = "") as.formula(paste(response, "~", given[2]))
seconds <- 0
fit_of <- function(formula, family, data = train) {
  seconds <<- seconds + sum(system.time(fit <- gam(formula, family, data, method = "REML"))[1:2])
  fit
}
link <- function(fit) drop(unname(predict(fit, test)))
scored <- function(fitted, logs) list(fitted = fitted, score = mean(logs))

found <- switch(given[1],
  tweedie = {
    fit <- fit_of(model("y"), tw()); eta <- link(fit)
    scored(eta, ldTweedie(y, exp(eta), fit$family$getTheta(TRUE), fit$reml.scale)[, 1])
  },
  beta = {
    fit <- fit_of(model("y"), betar()); eta <- link(fit); phi <- fit$family$getTheta(TRUE)
    scored(eta, dbeta(y, phi * plogis(eta), phi * plogis(-eta), log = TRUE))
  },
  student = {
    fit <- fit_of(model("y"), scat()); eta <- link(fit); theta <- fit$family$getTheta(TRUE)
    scored(eta, dt((y - eta) / theta[2], theta[1], log = TRUE) - log(theta[2]))
  },
  gev = {
    p <- predict(fit_of(list(model("y"), ~1, ~1), gevlss()), test, type = "response")
    t <- 1 + p[, 3] * (y - p[, 1]) / exp(p[, 2])
    scored(unname(p[, 1]), -p[, 2] - (1 + 1 / p[, 3]) * log(t) - t^(-1 / p[, 3]))
  },
  # mgcv has no beta-binomial family.
  betabinomial = list(fitted = link(fit_of(model("cbind(y, n - y)"), quasibinomial()))),
  quasipoisson = list(fitted = link(fit_of(model("y"), quasipoisson()))),
  quasibinomial = list(fitted = link(fit_of(model("y"), quasibinomial()))),
  multinomial = {
    p <- unname(predict(fit_of(list(model("y"), model()), multinom(2)), test, type = "response"))
    scored(p, log(p[cbind(seq_along(y), y + 1)]))
  },
  # ziplss is a hurdle model. Its count part also estimates that of a zero-inflated one.
  "poisson(zero='inflated')" = ,
  "poisson(zero='hurdle')" = {
    eta <- link(fit_of(list(model("y"), model()), ziplss())); mu <- exp(eta[, 1])
    positive <- log(-expm1(-exp(eta[, 2]))) + dpois(y, mu, log = TRUE) - log(-expm1(-mu))
    scored(eta[, 1], ifelse(y > 0, positive, -exp(eta[, 2])))
  },
  "gamma(zero='hurdle')" = {
    zero <- plogis(link(fit_of(model("y == 0"), binomial())))
    fit <- fit_of(model("y"), Gamma("log"), train[train$y > 0, ]); eta <- link(fit)
    positive <- dgamma(y, 1 / fit$reml.scale, scale = exp(eta) * fit$reml.scale, log = TRUE)
    scored(eta, ifelse(y > 0, log1p(-zero) + positive, log(zero)))
  }
)
cat(toJSON(c(found, seconds = seconds), digits = 8, auto_unbox = TRUE))
