# R's side of small_samples.py. For each run it writes the treatment's p-value, and the covariate's
# estimate and Wald interval, as the usual function for that design prints them.
suppressMessages({
  library(jsonlite); library(survival); library(MASS); library(lmerTest); library(clubSandwich)
  library(survey)
})
given <- commandArgs(TRUE); design <- given[1]; model <- given[2]
rows <- read.csv(file("stdin"))
fixed <- y ~ a + x + z; timed <- Surv(y, event) ~ a + x + z; mixed <- y ~ a + x + z + (1 | g)
family <- switch(model, normal = gaussian(), logit = binomial(), poisson = poisson(),
                 quasipoisson = quasipoisson(), gamma = Gamma("log"))

wald <- function(fit, df = Inf, b = coef(fit), se = sqrt(diag(vcov(fit)))) {
  df <- rep_len(df, 2); b <- b[c("a", "x")]; se <- se[c("a", "x")]
  unname(c(2 * pt(-abs(b[1] / se[1]), df[1]), b[2] + c(0, -1, 1) * qt(0.975, df[2]) * se[2]))
}
linear <- function(d) if (model == "normal") lm(fixed, d) else glm(fixed, family, d)
sampled <- function(d) svydesign(~g, strata = ~stratum, weights = ~w, data = d)

analyse <- switch(paste(design, if (is.null(family)) model else "glm"),
  "independent glm" = function(d) {
    fit <- linear(d)
    wald(fit, if (model %in% c("logit", "poisson")) Inf else fit$df.residual)
  },
  "independent negbin" = function(d) wald(glm.nb(fixed, d)),
  "independent polr" = function(d) wald(polr(factor(y) ~ a + x + z, d, Hess = TRUE)),
  "independent coxph" = function(d) wald(coxph(timed, d)),
  "independent weibull" = function(d) wald(survreg(timed, d)),
  "random glm" = function(d) {
    table <- coef(summary(if (model == "normal") lmer(mixed, d) else glmer(mixed, d, family)))
    wald(NULL, if (model == "normal") table[c("a", "x"), "df"] else Inf, table[, 1], table[, 2])
  },
  "cluster glm" = function(d) {
    table <- coef_test(fit <- linear(d), "CR2", cluster = d$g)
    wald(fit, table$df_Satt[2:3], se = setNames(table$SE, names(coef(fit))))
  },
  "cluster coxph" = function(d) wald(coxph(timed, d, cluster = g)),
  "survey glm" = function(d) {
    fit <- svyglm(fixed, sampled(d), family = family)
    wald(fit, fit$df.residual)
  },
  "survey coxph" = function(d) wald(svycoxph(timed, sampled(d)))
)
safely <- function(d) tryCatch(suppressMessages(suppressWarnings(analyse(d))), error = function(e) rep(NA, 4))
found <- if (is.null(analyse)) list() else unname(lapply(split(rows, rows$run), safely))
cat(toJSON(found, digits = 8, na = "null"))
