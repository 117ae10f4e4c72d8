# Writes everyday_references.json, with the simulated rows that the fits are of.
# Run from this folder: Rscript everyday_references.R
suppressMessages({
  library(lme4)
  library(survey)
  library(survival)
})
set.seed(2024)
n <- 120
d <- data.frame(x = round(rnorm(n), 2), g = rep(1:20, each = 6), arm = rep(0:1, n / 2))
d$w <- round(exp(runif(n, 0, 4)), 1)
d$y <- round(0.4 * d$x + rnorm(20, sd = 0.5)[d$g] + rnorm(n, sd = 2 / sqrt(d$w)), 2)
d$trials <- sample(2:15, n, TRUE)
d$hits <- rbinom(n, d$trials, plogis(d$x))
d$answer <- rbinom(n, 1, plogis(d$x))
d$year <- sample(2001:2014, n, TRUE)
d$age <- round(runif(n, 50, 70), 1)
d$time <- ceiling(rexp(n, exp(d$x / 2) / 30)) / 10
d$status <- sample(0:2, n, TRUE, c(0.25, 0.45, 0.3))
rows <- d
d <- transform(d, event = status > 0, start = round(age - 60, 1), stop = round(age + time - 60, 1))
described <- function(fit) list(params = unname(coef(fit)), bse = unname(sqrt(diag(vcov(fit)))))

# Precision weights. The standard errors are those of maximum likelihood, for reml=False.
line <- lm(y ~ x, d, weights = w)
shrink <- sqrt(df.residual(line) / n)
bread <- summary(line)$cov.unscaled
scores <- model.matrix(line) * d$w * resid(line)
logged <- lm(log(time) ~ x, d, weights = w)
mixed_of <- function(formula) {
  fit <- lmer(formula, d, weights = w, REML = FALSE,
              control = lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10)))
  # lmer takes the variances as known. These errors are from the Hessian in all parameters.
  deviance <- function(p) {
    lambda <- getME(fit, "Lambdat")
    lambda@x <- p[-(1:3)][getME(fit, "Lind")]
    v <- exp(2 * p[3]) * (as.matrix(crossprod(lambda %*% getME(fit, "Zt"))) + diag(1 / d$w))
    r <- d$y - getME(fit, "X") %*% p[1:2]
    c(determinant(v)$modulus + crossprod(r, solve(v, r)))
  }
  start <- c(fixef(fit), log(sigma(fit)), getME(fit, "theta"))
  hessian <- optimHess(start, deviance, control = list(ndeps = rep(1e-4, length(start)))) / 2
  list(params = unname(fixef(fit)), bse = unname(sqrt(diag(solve(hessian))))[1:2],
       llf = c(logLik(fit)), sigma = sigma(fit), fitted = unname(fitted(fit))[1:5])
}

late <- coxph(Surv(start, stop, event) ~ x, d)
curve <- survfit(late, data.frame(x = 0.5))
plain <- coxph(Surv(stop, event) ~ x, d)
plain_curve <- survfit(plain, data.frame(x = 0.5))
at <- c(-6, -2.5, 0, 4.2)
steps <- summary(survfit(Surv(stop, event) ~ 1, d), times = at)
entered <- summary(survfit(Surv(start, stop, event) ~ 1, d), times = at)
gray <- cmprsk::crr(d$stop + 60, d$status, d$x, gtol = 1e-12)
design <- svydesign(~g, weights = ~w, data = d)
uncensored <- d[d$event, ]

found <- list(
  rows = rows,
  lm = list(params = unname(coef(line)), bse = described(line)$bse * shrink, llf = c(logLik(line)),
            aic = AIC(line), bic = BIC(line), sigma = sigma(line) * shrink,
            pearson = unname(resid(line, "pearson"))[1:5],
            hc0 = unname(sqrt(diag(bread %*% crossprod(scores) %*% bread))),
            ratio = 2 * c(logLik(line) - logLik(update(line, . ~ 1)))),
  logged = unname(coef(logged)),
  intercepts = mixed_of(y ~ x + (1 | g)),
  slopes = mixed_of(y ~ x + (x | g)),
  shares = with(list(fit = glm(hits / trials ~ x, binomial, d, trials, epsilon = 1e-14)),
                c(described(fit), list(aic = AIC(fit), fitted = unname(fitted(fit))[1:5]))),
  domain = described(svyglm(answer ~ x, subset(design, g > 4), family = quasibinomial(),
                            control = glm.control(1e-14, 100))),
  cubic = unname(coef(lm(y ~ x + poly(year, 3), d))["x"]),
  at = at,
  late = c(described(late), list(survival = summary(curve, times = at)$surv,
                                 martingale = unname(resid(late))[1:8])),
  plain = c(described(plain), list(
    survival = summary(plain_curve, times = at)$surv,
    quartile = unname(quantile(plain_curve, 0.25, conf.int = FALSE)),
    rmst = unname(summary(plain_curve, rmean = 5)$table["rmean"]),
    concordance = concordance(plain)$concordance)),
  steps = list(survival = steps$surv, se = steps$std.err, at_risk = steps$n.risk),
  entered = entered$surv,
  finegray = list(params = unname(gray$coef), bse = sqrt(c(gray$var))),
  gray = unname(cmprsk::cuminc(uncensored$time, uncensored$status, uncensored$arm)$Tests[, "stat"])
)
jsonlite::write_json(found, "everyday_references.json", digits = I(11), auto_unbox = TRUE,
                     dataframe = "columns")
