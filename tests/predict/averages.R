# Makes averages.json, R's averages over the rows of a fit and their contrasts:
#     apt-get install r-cran-{emmeans,riskregression,numderiv,jsonlite}
#     Rscript tests/predict/averages.R > tests/predict/averages.json
suppressPackageStartupMessages({
  library(survival)
  library(emmeans)
  library(riskRegression)
})
pair <- function(estimate, se) list(estimate = I(unname(estimate)), se = I(unname(se)))
delta <- function(quantity, values, covariance) {
  slopes <- numDeriv::jacobian(quantity, values)
  pair(quantity(values), sqrt(diag(slopes %*% covariance %*% t(slopes))))
}

births <- transform(MASS::birthwt, smoke = factor(smoke), race = factor(race))
low <- glm(low ~ smoke + age + lwt + race, binomial, births, control = list(epsilon = 1e-13))
standardised <- function(covariance) {
  means <- emmeans(low, "smoke", counterfactuals = "smoke", vcov. = covariance)
  list(
    risks = with(summary(means), pair(prob, SE)),
    difference = with(summary(pairs(means, reverse = TRUE)), pair(estimate, SE))
  )
}
risk <- function(b, rows) plogis(model.matrix(formula(low), rows) %*% b)
smoking <- function(level) transform(births, smoke = factor(level, 0:1))

deaths <- subset(colon, etype == 2)
terms <- Surv(time, status) ~ rx + sex + age + obstruct + node4 + extent
arm <- function(level) transform(deaths, rx = factor(level, levels(rx)))
weibull <- survreg(terms, deaths)
surviving <- function(b, rows, time) {
  location <- model.matrix(terms, rows) %*% head(b, -1)
  sapply(time, function(t) mean(1 - psurvreg(t, location, exp(tail(b, 1)))))
}
of_arms <- function(quantity) delta(
  function(b) quantity(b, arm("Lev+5FU")) - quantity(b, arm("Obs")),
  c(coef(weibull), log(weibull$scale)), vcov(weibull)
)
cox <- coxph(terms, deaths, x = TRUE)
effect <- ate(cox, data = deaths, treatment = "rx", times = 1826, verbose = FALSE)
# The infinitesimal jackknife, with the rows' covariates held. With these tied times ate's own error
# is 3% less, as are its errors of the coefficients beside those of coxph(robust = TRUE).
reweighted <- function(weights) {
  b <- coxph.fit(cox$x, cox$y, NULL, NULL, coef(cox), coxph.control(), weights, "efron", NULL)$coefficients
  risks <- weights * exp(cox$x %*% b)
  died <- which(deaths$status == 1 & deaths$time <= 1826)
  hazard <- sum(weights[died] / sapply(deaths$time[died], function(t) sum(risks[deaths$time >= t])))
  others <- cox$x[, -(1:2)] %*% b[-(1:2)]
  mean(exp(-hazard * exp(others + b[2])) - exp(-hazard * exp(others)))
}
jackknife <- sqrt(sum(numDeriv::grad(reweighted, rep(1, nrow(deaths)), "simple")^2))
restricted <- function(rows) mean(summary(survfit(cox, rows), rmean = 1826)$table[, "rmean"])

mgus <- na.omit(with(mgus2, data.frame(
  time = ifelse(pstat == 1, ptime, futime) + id / 2000, status = ifelse(pstat == 1, 1, 2 * death),
  age, sex, mspike
)))
Hist <- prodlim::Hist
causes <- CSC(Hist(time, status) ~ age + sex + mspike, mgus)
incidence <- ate(causes, data = mgus, treatment = "sex", times = 120, cause = 1, verbose = FALSE)

cat(jsonlite::toJSON(list(
  logit = c(standardised(vcov(low)), list(
    robust = standardised(sandwich::vcovHC(low, "HC0"))$difference,
    ratio = delta(function(b) mean(risk(b, smoking(1))) / mean(risk(b, smoking(0))), coef(low), vcov(low)),
    slope = delta(function(b) {
      p <- risk(b, births)
      tapply(b["lwt"] * p * (1 - p), births$race, mean)
    }, coef(low), vcov(low))
  )),
  weibull = list(
    survival = of_arms(function(b, rows) surviving(b, rows, 1826)),
    quartile = of_arms(function(b, rows) {
      uniroot(function(t) surviving(b, rows, t) - 0.75, c(10, 1e4), tol = 1e-11)$root
    }),
    rmst = of_arms(function(b, rows) {
      integrate(function(t) surviving(b, rows, t), 0, 1826, rel.tol = 1e-10)$value
    })
  ),
  coxph = list(
    survival = with(effect$diffRisk[A == "Obs" & B == "Lev+5FU"], pair(-estimate, jackknife)),
    rmst = restricted(arm("Lev+5FU")) - restricted(arm("Obs"))
  ),
  causes = list(
    risks = with(incidence$meanRisk, pair(estimate, se)),
    difference = with(incidence$diffRisk, pair(estimate, se))
  )
), digits = 10, auto_unbox = TRUE), "\n")
