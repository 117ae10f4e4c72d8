# Writes cluster_references.json: simulated rows, and what R's packages make of them.
library(clubSandwich)
library(survival)
set.seed(1)
sizes <- c(4, 6, 9, 12, 5, 20, 7, 3, 14, 10, 8, 22)
g <- rep(seq_along(sizes), sizes)
n <- length(g)
u <- rnorm(12)[g]
d <- data.frame(g = g, arm = as.numeric(g %% 3 == 0), x = round(rnorm(n) + rnorm(12)[g], 3))
d$f <- sample(letters[1:4], n, TRUE)
d$k <- sample(LETTERS[1:15], n, TRUE)
d$w <- round(runif(n, 1, 4), 2)
d$y <- round(0.5 * d$x + u + rnorm(n) * exp(d$x / 4), 3)
d$b <- rbinom(n, 1, plogis(0.5 * d$x + u / 2))
d$count <- rpois(n, exp(0.5 + 0.3 * d$x + u / 2))
d$t <- round(rexp(n, exp(0.5 * d$x + u)), 2) + 0.01
d$e <- rbinom(n, 1, 0.8)

clustered <- function(fit) {
  v <- vcovCR(fit, cluster = d$g, type = "CR2")
  each <- coef_test(fit, v)
  joint <- Wald_test(fit, constrain_zero("^f[bcd]$", reg_ex = TRUE), v, test = "HTZ")
  list(se = each$SE, df = each$df_Satt, joint = c(joint$Fstat, joint$df_denom, joint$p_val),
       hc3 = sqrt(diag(sandwich::vcovHC(fit, "HC3"))))
}
exact <- glm.control(epsilon = 1e-14)
# The Nelson-Aalen estimate, which is the baseline of a Cox model without covariates.
hazards <- survfit(Surv(t, e) ~ 1, d, weights = w, cluster = g, robust = TRUE, ctype = 1)
hazards <- summary(hazards, times = c(0.05, 0.2, 0.5, 1, 3))
out <- list(
  rows = as.list(d),
  normal = clustered(lm(y ~ f + x + arm, d)),
  within = clustered(lm(y ~ f + x + k + factor(g), d)),
  logit = clustered(glm(b ~ f + x + arm, binomial, d, control = exact)),
  poisson = clustered(glm(count ~ f + x + arm, poisson, d, control = exact)),
  hazards = list(time = hazards$time, value = hazards$cumhaz, se = hazards$std.chaz)
)
jsonlite::write_json(out, "cluster_references.json", digits = 10, auto_unbox = TRUE)
