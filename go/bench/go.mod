module cofferdam/bench

go 1.25.0

require (
	cofferdam v0.0.0
	github.com/tetratelabs/wazero v1.12.0
)

require golang.org/x/sys v0.44.0 // indirect

replace cofferdam => ../
