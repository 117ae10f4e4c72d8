# Writes parametric_references.json: simulated data, and R's fits of gamma and zero-inflated models.
# Run it in this folder: Rscript parametric_references.R
library(jsonlite); library(MASS); library(mgcv); library(pscl)
set.seed(28)
n <- 400
d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n), 3), g = sample(c("a", "b", "c"), n, TRUE),
                exposure = round(runif(n, 0.5, 3), 2), w = sample(1:3, n, TRUE))
mu <- exp(0.7 + 0.5 * d$x + 0.4 * (d$g == "b"))
phi <- exp(-1 + 1.2 * d$z)
d$cost <- signif(rgamma(n, 1 / phi, scale = 100 * mu * phi), 6)
counted <- runif(n) > plogis(-1.2 + 1.5 * d$z - 0.5 * d$x)
d$visits <- counted * rnbinom(n, mu = mu * d$exposure, size = 2)

gamma_glm <- function(fit) {
  shape <- gamma.shape(fit, it.lim = 100, eps.max = 1e-10)$alpha
  list(llf = sum(fit$prior.weights * dgamma(fit$y, shape, scale = fitted(fit) / shape, log = TRUE)),
       params = unname(c(coef(fit), -log(shape))), mean = unname(fitted(fit)[1:5]))
}
# The mean's standard errors are glm's, given the dispersions, and the scale's are from its observed information.
gamma_lss <- function(fit) {
  shape <- exp(-fitted(fit)[, 2]); Z <- model.matrix(~z, d)
  mean <- glm(cost ~ x + g, Gamma("log"), cbind(d, shape), weights = shape, control = tight)
  r <- d$cost / fitted(mean); score <- log(shape * r) + 1 - digamma(shape) - r
  scale <- solve(crossprod(Z * shape * (shape * trigamma(shape) - 1 - score), Z))
  list(llf = as.numeric(logLik(fit)), params = unname(coef(fit)),
       bse = unname(sqrt(c(diag(vcov(mean)), diag(scale)))), mean = unname(fitted(fit)[1:5, 1]))
}
# In our order: the count part, then any log alpha, which is -log theta, then the zero part.
inflated <- function(fit) {
  se <- sqrt(diag(vcov(fit))); count <- seq_along(coef(fit, "count"))
  list(llf = as.numeric(logLik(fit)),
       params = unname(c(coef(fit, "count"), if (!is.null(fit$theta)) -log(fit$theta), coef(fit, "zero"))),
       bse = unname(c(se[count], fit$SE.logtheta, se[-count])),
       mean = unname(fitted(fit)[1:5]), zero = unname(predict(fit, type = "zero")[1:5]),
       probabilities = unname(predict(fit, type = "prob")[1:5, 1:4]),
       pearson = unname(residuals(fit, "pearson")[1:5]))
}
tight <- glm.control(1e-12, 100)
exact <- zeroinfl.control(reltol = 1e-15)
fits <- list(
  "cost | x + g ~ gamma" = gamma_glm(glm(cost ~ x + g, Gamma("log"), d, control = tight)),
  "cost | x + offset(log(exposure)) ~ gamma" =
    gamma_glm(glm(cost ~ x + offset(log(exposure)), Gamma("log"), d, control = tight)),
  "cost | x + g | z ~ gamma" =
    gamma_lss(gam(list(cost ~ x + g, ~z), gammals(list("identity", "identity")), d)),
  "visits | x + g ~ negbin(zero='inflated')" =
    inflated(zeroinfl(visits ~ x + g | 1, d, dist = "negbin", control = exact)),
  "visits | x + g + offset(log(exposure)) | zero = z + x ~ negbin(zero='inflated')" =
    inflated(zeroinfl(visits ~ x + g + offset(log(exposure)) | z + x, d, dist = "negbin", control = exact)),
  "visits | x | zero = g + offset(z) ~ poisson(zero='inflated')" =
    inflated(zeroinfl(visits ~ x | g + offset(z), d, control = exact))
)
write_json(list(data = as.list(d), fits = fits), "parametric_references.json", digits = 10, auto_unbox = TRUE)
