# The latencies of a website's services, for the data of DoWhy's microservice example.
`Product DB`, `Customer DB`, `Order DB`, `Shipping Cost Service`
`Caching Service`(`Product DB`)
`Product Service`(`Caching Service`, `Shipping Cost Service`, `Customer DB`)
`Auth Service`(`Customer DB`)
`Order Service`(`Order DB`)
API(`Product Service`, `Customer DB`, `Auth Service`, `Order Service`)
www(API, `Auth Service`)
Website(www)
