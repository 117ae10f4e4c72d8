# Writes firth_references.json. Run from this folder: Rscript firth_references.R
#
# Each penalised likelihood is written out here, and maximised and profiled by optim and uniroot.
# Where brglm2 has the model, the estimates and standard errors are brglm2's.
suppressMessages({library(brglm2); library(survival)})

set.seed(1)
n <- 60
d <- data.frame(x = round(rnorm(n), 2), a = rep(c(0, 0, 0, 0, 1), n / 5), set = rep(1:15, each = 4))
d$exposure <- round(runif(n, 1, 3), 1)
d$y <- rbinom(n, 1, plogis(d$x)) * (1 - d$a)
d$count <- rpois(n, d$exposure * exp(d$x / 2)) * (1 - d$a)
d$wide <- rnbinom(n, mu = 4 * exp(d$x / 2), size = 1.5) * (1 - d$a)
d$trials <- rep(3:6, n / 4)
d$k <- rbinom(n, d$trials, plogis(d$x)) * (1 - d$a)
d$grade <- ifelse(d$a == 1, 1, 1 + findInterval(d$x + rlogis(n), c(-1, 1)))
d$class <- ifelse(d$grade == 1 & d$x > 0, "b", c("a", "b", "c")[d$grade])
d$time <- round(rexp(n, exp(d$x / 2)), 4)
d$event <- rbinom(n, 1, 0.8) * (1 - d$a)
d$case <- ave(d$x + rlogis(n) - 100 * d$a, d$set, FUN = function(u) 1 * (u == max(u)))
d$visits <- ifelse(d$a == 1 | d$y == 1, 1 + rpois(n, 2), 0)
X <- cbind(1, d$x, d$a)

maximum <- function(f, start) {
  if (length(start) == 1) return(list(value = optimize(f, start + c(-5, 5), maximum = TRUE, tol = 1e-7)$objective))
  optim(start, f, method = "BFGS",
        control = list(fnscale = -1, reltol = 1e-13, ndeps = rep(1e-5, length(start)), maxit = 500))
}
# The estimates, and the 95% profile interval and p-value of the coefficients in `shown`.
profiled <- function(f, start, shown = seq_along(start)) {
  best <- maximum(f, start)
  each <- sapply(shown, function(j) {
    ratio <- function(value) {
      2 * (best$value - maximum(function(b) f(append(b, value, j - 1)), best$par[-j])$value)
    }
    end <- function(side) {
      miss <- function(step) ratio(best$par[j] + side * step) - qchisq(0.95, 1)
      best$par[j] + side * uniroot(miss, c(0, 1), extendInt = "upX", tol = 1e-5)$root
    }
    c(end(-1), end(1), pchisq(ratio(0), 1, lower.tail = FALSE))
  })
  list(params = best$par[shown], lower = each[1, ], upper = each[2, ], pvalues = each[3, ])
}
half_log_det <- function(information) as.numeric(determinant(information)$modulus) / 2
with_brglm <- function(found, params, bse) {
  stopifnot(max(abs(found$params - params)) < 1e-4)
  modifyList(found, list(params = as.numeric(params), bse = as.numeric(bse)))
}

generalised <- function(y, family, weights = rep(1, n), offset = rep(0, n), design = X, firth = TRUE) {
  f <- function(b) {
    eta <- drop(design %*% b) + offset
    mu <- family$linkinv(eta)
    information <- crossprod(design, weights * family$mu.eta(eta)^2 / family$variance(mu) * design)
    -sum(family$dev.resids(y, mu, weights)) / 2 + firth * half_log_det(information)
  }
  fit <- glm(y ~ 0 + design, family, weights = weights, offset = offset, method = brglmFit,
             type = if (firth) "MPL_Jeffreys" else "ML", epsilon = 1e-10, maxit = 1000)
  with_brglm(profiled(f, rep(0, ncol(design))), coef(fit), sqrt(diag(vcov(fit))))
}

classes <- function() {
  f <- function(b) {
    p <- prop.table(exp(X %*% cbind(0, matrix(b, 3))), 1)
    block <- function(j, k) crossprod(X, p[, j] * ((j == k) - p[, k]) * X)
    sum(log(p[cbind(1:n, factor(d$class))])) +
      half_log_det(rbind(cbind(block(2, 2), block(2, 3)), cbind(block(3, 2), block(3, 3))))
  }
  fit <- brmultinom(factor(class) ~ x + a, d, type = "AS_mean", epsilon = 1e-10, maxit = 1000)
  with_brglm(profiled(f, rep(0, 6)), t(coef(fit)), t(summary(fit)$standard.errors))
}

# The information is the observed one, in the first threshold and the log of the gap to the second.
ordinal <- function() {
  f <- function(b) {
    cuts <- c(-50, b[3], b[3] + exp(b[4]), 50)
    eta <- drop(X[, -1] %*% b[1:2])
    u <- cuts[d$grade + 1] - eta
    l <- cuts[d$grade] - eta
    p <- plogis(u) - plogis(l)
    U <- cbind(-X[, -1], 1, exp(b[4]) * (d$grade == 2))
    L <- cbind(-X[, -1], 1, exp(b[4]) * (d$grade == 3))
    scores <- (dlogis(u) * U - dlogis(l) * L) / p
    curved <- function(z, Z) crossprod(Z, dlogis(z) * (1 - 2 * plogis(z)) / p * Z)
    sum(log(p)) + half_log_det(crossprod(scores) - curved(u, U) + curved(l, L))
  }
  profiled(f, c(0, 0, -1, 0.5), 1:2)
}

# Heinze and Schemper, "A solution to the problem of monotone likelihood in Cox regression" (2001).
partial <- function(response, strata = NULL) {
  at <- function(b) {
    suppressWarnings(coxph.fit(X[, -1], response, strata, NULL, b, coxph.control(iter.max = 0),
                               NULL, "efron", NULL, resid = FALSE))
  }
  found <- profiled(function(b) with(at(b), loglik[1] - half_log_det(var)), c(0, 0))
  c(found, list(bse = sqrt(diag(at(found$params)$var))))
}

# The penalty is evaluated at the maximum likelihood dispersion, and does not act on the dispersion.
overdispersed <- function() {
  size <- MASS::glm.nb(wide ~ x, d[d$a == 0, ])$theta
  f <- function(b) {
    mu <- exp(drop(X %*% b[1:3]))
    sum(dnbinom(d$wide, exp(-b[4]), mu = mu, log = TRUE)) +
      half_log_det(crossprod(X, mu / (1 + mu / size) * X))
  }
  profiled(f, c(1, 0, 0, 0), 1:3)
}

found <- list(
  logit = generalised(d$y, binomial()),
  probit = generalised(d$y, binomial("probit")),
  trials = generalised(d$k / d$trials, binomial(), d$trials),
  poisson = generalised(d$count, poisson(), offset = log(d$exposure)),
  negbin = overdispersed(),
  hurdle = generalised(1 * (d$visits == 0), binomial()),
  multinomial = classes(),
  polr = ordinal(),
  coxph = partial(Surv(d$time, d$event)),
  clogit = partial(Surv(rep(1, n), d$case), d$set),
  not_separated = generalised(d$y, binomial(), design = X[, 1:2]),
  maximum_likelihood = generalised(d$y, binomial(), design = X[, 1:2], firth = FALSE)
)
jsonlite::write_json(list(rows = as.list(d), fits = found), "firth_references.json", digits = 7)
